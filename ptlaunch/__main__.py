from ptlaunch.cli.main import main

main()
