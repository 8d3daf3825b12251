"""The client's side: find or start a cluster, and follow a job on it."""
