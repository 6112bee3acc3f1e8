"""The binary format and the encryption of the profile cookie."""
