"""The features that nvdlfw-inspect's configuration switches on. Pass this folder in its `feature_dirs`.

It executes each file here afresh, under its bare name. So they keep no state, and `api.py` registers the classes that
an ordinary import gives.
"""
