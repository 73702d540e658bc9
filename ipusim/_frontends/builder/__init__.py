"""The front end of programs that are built op by op."""
