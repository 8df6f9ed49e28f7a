"""What a prefix cache is worth on a trace."""
