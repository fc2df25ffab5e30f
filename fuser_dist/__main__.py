from fuser_dist.cli import main

raise SystemExit(main())
