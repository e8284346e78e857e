"""What Python users and the commands both call, to build a city and to use a finished one.

Only the names in `garner_ray.__all__` are public. This file imports nothing, so that `garner run` starts quickly.
"""
