"""`Builder`, which writes an ONNX model.

`writer` holds one graph and infers its shapes, `ai_onnx` and `ai_graphcore` offer the operators,
and `annotations` sets the attributes that steer a session.
"""
