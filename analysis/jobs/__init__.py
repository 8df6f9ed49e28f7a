"""What a user can ask for: the request of each job, and how a job is called."""
