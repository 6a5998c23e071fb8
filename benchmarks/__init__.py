"""Speed and memory, measured on whole processes. Linux only, since it reads /proc."""
