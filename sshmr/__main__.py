from sshmr.cli import main

main()
