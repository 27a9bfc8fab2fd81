from slimskip.cli import main

raise SystemExit(main())
