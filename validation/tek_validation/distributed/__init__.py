"""Checks across ranks: `tek validate --suite distributed`."""
