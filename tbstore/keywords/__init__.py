"""Keyword profiles: the few keywords on which each user is most likely to click an ad.

The method, and the equation numbers that this package cites, are from Bilenko and Richardson, "Predictive
Client-side Profiles for Personalized Advertising" (KDD 2011).

`api` holds the entry points. Each of these parts imports only from those before it: inventory, statistics, models,
selection, cookie, client, and then service and evaluation.
"""
