"""HDFS, by its own protocol and by WebHDFS."""
