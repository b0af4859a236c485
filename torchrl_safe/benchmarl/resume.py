"""Train on from a checkpoint. The evaluations that the run already has stay as they are."""

from ._commands import reopened

if __name__ == "__main__":
    reopened(__doc__).run()
