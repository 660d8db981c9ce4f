from resilient.cli import main

main()
