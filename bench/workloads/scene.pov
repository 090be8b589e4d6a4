// A still life: glass, metal, stone and wood, with soft shadows, solid geometry and an isosurface.
#version 3.7;
global_settings { assumed_gamma 1 max_trace_level 8 }
camera { location <0, 4, -9> look_at <0, 0.8, 0> right x * 4 / 3 angle 50 }
light_source { <-6, 9, -6> rgb 1 area_light x * 2, z * 2, 4, 4 adaptive 1 }
light_source { <7, 5, -3> rgb <0.3, 0.3, 0.4> }
sky_sphere { pigment { bozo turbulence 0.6 color_map { [0.4 rgb <0.2, 0.4, 0.9>] [1 rgb 1] } } }

plane {
    y, 0
    pigment { wood turbulence 0.2 color_map { [0 rgb <0.5, 0.3, 0.1>] [1 rgb <0.3, 0.1, 0>] } }
    normal { bumps 0.05 scale 0.2 }
    finish { reflection 0.15 }
}
difference {
    sphere { <0, 1.2, 0>, 1.2 }
    cylinder { <0, 0.6, 0>, <0, 3, 0>, 0.7 }
    pigment { rgbf <0.9, 1, 0.95, 0.9> }
    finish { specular 0.8 reflection 0.1 }
    interior { ior 1.5 }
}
isosurface {
    function { sqrt(x * x + y * y + z * z) - 0.9 + 0.08 * sin(7 * x) * sin(7 * y) * sin(7 * z) }
    contained_by { box { -1.1, 1.1 } }
    max_gradient 2
    pigment { granite color_map { [0 rgb 0.1] [1 rgb <0.9, 0.7, 0.6>] } }
    translate <-2.6, 1, 0.5>
}
blob {
    threshold 0.5
    #for (Drop, 0, 11)
        sphere { <0.5 * cos(Drop), 0.3 + Drop / 6, 0.5 * sin(Drop)>, 0.6, 1 }
    #end
    pigment { marble turbulence 0.8 }
    finish { phong 0.7 }
    translate <2.6, 0, 0.5>
}
#for (Ring, 0, 23)
    torus {
        0.3, 0.09
        pigment { rgb <0.9, 0.4 + Ring / 50, 0.2> }
        finish { metallic specular 0.6 reflection 0.5 }
        rotate x * Ring * 35
        translate <3.9, 0.4, 0>
        rotate y * Ring * 15
    }
#end
