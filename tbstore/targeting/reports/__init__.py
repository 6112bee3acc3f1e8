"""The sections of the HTML report on campaigns and on the study."""
