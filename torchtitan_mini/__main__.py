from torchtitan_mini.cli import main

main()
