"""High availability: schedulers elect a master in ZooKeeper, and everyone else follows it."""
