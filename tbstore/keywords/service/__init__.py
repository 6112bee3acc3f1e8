"""The HTTP service behind `tbstore keywords serve`."""
