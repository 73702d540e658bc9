"""Each front end turns a user's program into a `Program`, and declares its ports."""
