"""What Graphcore's APIs share: devices, errors and session options."""
