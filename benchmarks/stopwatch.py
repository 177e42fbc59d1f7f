"""Time a command from start to exit. It runs inside any wrapper, whose own cost stays out."""

import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    subprocess.run(sys.argv[1:], check=True)
    print(f"seconds={time.perf_counter() - start:.6g}")
