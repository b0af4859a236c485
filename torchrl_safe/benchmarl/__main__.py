"""BenchMARL's command line, with our algorithms among its choices."""

from benchmarl.run import hydra_experiment

if __name__ == "__main__":
    hydra_experiment()
