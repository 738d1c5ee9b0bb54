"""Start a run from the weights, the encoding and the settings of another: `train --init-from`."""
