"""`benchmarl.evaluate`, for the checkpoints of our algorithms too."""

import runpy

if __name__ == "__main__":
    runpy.run_module("benchmarl.evaluate", run_name="__main__")
