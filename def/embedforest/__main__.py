from embedforest.cli import main

main()
