from groupfit.cli import main

main()
