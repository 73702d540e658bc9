"""Sessions, which run an ONNX model.

`model` reads it, `forward` traces it into the IR, `training` adds gradients and the optimizer,
`configuration` chooses the passes, `preparation` does all that in turn, and `session` keeps the
result on the device.
"""
