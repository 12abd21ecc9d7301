"""What the process has been given: cores, quotas, and a place among the ranks of a job."""
