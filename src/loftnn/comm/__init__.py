"""What ranks do together: joining a job, numbered calls, sums over replicas, and codecs."""
