"""Declared feature views: applying their definitions, and their catalogue."""
