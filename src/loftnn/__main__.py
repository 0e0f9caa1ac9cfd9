from loftnn.cli.main import main

main()
