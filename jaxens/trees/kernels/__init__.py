"""C++ kernels that bin, grow trees and find leaves on a CPU, through XLA's foreign function interface. Private."""
