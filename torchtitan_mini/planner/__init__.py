"""What a job needs of a cluster, found without one."""
