"""The planner behind both matmul and convolution. A matmul is a convolution with no window."""
