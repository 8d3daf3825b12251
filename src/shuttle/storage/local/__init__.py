"""Local disks, and network file systems that are mounted like them."""
