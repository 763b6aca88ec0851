from mechprobe.cli.app import main

main()
