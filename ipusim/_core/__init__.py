"""What every front end stands on: options, the table of passes, the runner and the step."""
