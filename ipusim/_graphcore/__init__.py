"""What Graphcore's APIs share: devices, errors, session options and a few internals."""
