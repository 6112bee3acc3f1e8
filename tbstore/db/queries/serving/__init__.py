"""Queries on the rows of users' own Feast views, and copies in external stores."""
