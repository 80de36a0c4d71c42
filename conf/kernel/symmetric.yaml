# k(c, s) + k(c, -s), for tasks where V(s) = V(-s).
defaults: [gauss, _self_]
widths: [0.11]
symmetric: true
