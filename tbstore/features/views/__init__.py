"""Feature views as data: their keys, their typed fields and the SQL that reads them."""
