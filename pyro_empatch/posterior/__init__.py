"""A model's log joint density, the whitening that makes the guide a posterior, and its solver.

``joint.py`` has the density, ``whitening.py`` the map, and ``solve.py`` the stages that find it.
"""
