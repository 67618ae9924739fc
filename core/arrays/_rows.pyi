import numpy as np
from numpy.typing import NDArray

def copy_rows(target: NDArray[np.uint8], source: NDArray[np.uint8], /) -> None: ...
