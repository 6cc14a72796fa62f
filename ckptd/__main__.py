from ckptd.cli.main import main

main()
