"""What joins the features to PyTorch's layers. Only `namespace` needs nvdlfw-inspect."""
