"""`Trainer`: a loss function and an optimizer as one program."""
