"""Profile selection by submodular maximization, and the batch job that fills tb.keyword_profiles."""
