from localsgd.cli import main

main()
