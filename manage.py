#!/usr/bin/env python
from mcpplatform.cli import main

if __name__ == "__main__":
    main()
