"""The layers in plain torch operations, which is how `export.onnx_export` shows them to an exporter."""
