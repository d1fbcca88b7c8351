"""OpenDRIVE text for a town of oval tracks, from which the real client makes a map with no server.

In CARLA's coordinates, the first track's first straight runs along x from the origin. Across it lie:

    y = -6.5 sidewalk -4.5 shoulder -3.5 oncoming lane 0 lane 3.5 lane 7 sidewalk 9
"""

import math

STRAIGHT_M = 120
RADIUS_M = 40
LENGTH_M = STRAIGHT_M + math.pi * RADIUS_M
SPACING_M = 250
# By id: the type, the width, and the mark at the outer edge.
LANES = {
    3: ("sidewalk", 2, "none"),
    2: ("shoulder", 1, "none"),
    1: ("driving", 3.5, "solid"),
    -1: ("driving", 3.5, "broken"),
    -2: ("driving", 3.5, "solid"),
    -3: ("sidewalk", 2, "none"),
}


def opendrive(tracks_a_side=1, rule="RHT"):
    roads = []
    for track in range(tracks_a_side**2):
        x = track % tracks_a_side * SPACING_M
        y = track // tracks_a_side * SPACING_M
        one = 2 * track + 1
        other = 2 * track + 2
        roads.append(_road(one, other, x, y, 0, rule))
        roads.append(_road(other, one, x + STRAIGHT_M, y + 2 * RADIUS_M, math.pi, rule))
    header = "<header><geoReference>+lat_0=0 +lon_0=0</geoReference></header>"
    return f"<OpenDRIVE>{header}{''.join(roads)}</OpenDRIVE>"


def _road(number, neighbour, x, y, heading, rule):
    """Returns half of a track: a straight, and a half circle to the left."""
    return f"""
    <road id="{number}" length="{LENGTH_M}" junction="-1" rule="{rule}">
      <link>
        <predecessor elementType="road" elementId="{neighbour}" contactPoint="end"/>
        <successor elementType="road" elementId="{neighbour}" contactPoint="start"/>
      </link>
      <planView>
        <geometry s="0" x="{x}" y="{y}" hdg="{heading}" length="{STRAIGHT_M}"><line/></geometry>
        <geometry s="{STRAIGHT_M}" x="{x + STRAIGHT_M * math.cos(heading)}" y="{y}" hdg="{heading}"
                  length="{math.pi * RADIUS_M}"><arc curvature="{1 / RADIUS_M}"/></geometry>
      </planView>
      <lanes><laneSection s="0">
        <left>{"".join(_lane(lane) for lane in LANES if lane > 0)}</left>
        <center><lane id="0" type="none">
          <roadMark sOffset="0" type="solid broken" color="yellow" width="0.15"/>
        </lane></center>
        <right>{"".join(_lane(lane) for lane in LANES if lane < 0)}</right>
      </laneSection></lanes>
    </road>"""


def _lane(number):
    kind, width_m, mark = LANES[number]
    return f"""
    <lane id="{number}" type="{kind}">
      <link><predecessor id="{number}"/><successor id="{number}"/></link>
      <width sOffset="0" a="{width_m}" b="0" c="0" d="0"/>
      <roadMark sOffset="0" type="{mark}" color="white" width="0.15"/>
    </lane>"""
