"""The variational family, in plain torch: q(θ) = Σ_k p_k N(M_k, σ²), and its couplings."""
