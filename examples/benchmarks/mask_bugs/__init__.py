"""What `find_mask_bugs.py` needs: published games, and the bugs to plant in their rollouts."""
